"""The problems, and what a plane and its multipliers prove about them."""
