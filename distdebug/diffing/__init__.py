"""`diff`: compares the fingerprints of two recordings, and explains the first step in which they part."""
