"""The methods that the paper compares with. The main job imports nothing from here."""
