"""Where rows live, and how ids and pooled vectors travel between ranks."""
