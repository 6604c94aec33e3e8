"""Tests that know only what the manual shows, and so hold however the library is built."""
