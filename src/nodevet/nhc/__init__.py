"""LBNL NHC's configuration files, run as NHC would run them."""
