"""Every use of a private torch name, and every difference between torch versions."""
