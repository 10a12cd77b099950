"""One file for each library that a job may use. A library's probe is installed when the job imports it."""
