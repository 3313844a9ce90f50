"""What every other package may use: errors, seeding, the ordered sum, groups of processes."""
