"""Charts and the page. Tables in, pictures out."""
