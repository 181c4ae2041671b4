"""What generates the manual's reference and notebooks, and what builds its site."""
