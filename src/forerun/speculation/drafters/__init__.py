"""The drafters, one file each. `catalog` picks them from the options."""
