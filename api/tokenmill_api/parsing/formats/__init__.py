"""One file for each way in which models write thoughts and calls. `registry` lists them."""
