"""What runs inside a rank: its start-up, the user's code, and the thread that answers the launcher."""
