"""Reference solvers that share no code with jaxdisc, hard problems, and checks of every claim."""
