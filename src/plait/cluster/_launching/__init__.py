"""`plait run`: starting a job's processes, watching them and ending them."""
