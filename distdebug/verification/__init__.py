"""`verify`: runs a job and the same program as one process, and says whether they train the same."""
