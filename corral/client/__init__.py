"""The one client of a gateway, for the command line, the browser UI and `corral bench`."""
