"""The proximal term's strength and the temperature, which change between passes."""
