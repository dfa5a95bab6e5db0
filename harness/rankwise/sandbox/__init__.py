"""Run a command so that it touches nothing of the user's: no file that exists, and no service. See `client.Sandbox`."""
