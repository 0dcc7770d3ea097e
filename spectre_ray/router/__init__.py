"""Fleet policies: who drafts for whom, and which replica gets a request. No Ray, no clock."""
