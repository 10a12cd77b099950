"""What distdebug adds to a notebook's kernel: the magics, and a watch over the jobs that are open."""
