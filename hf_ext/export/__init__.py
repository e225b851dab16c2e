"""What leaves a run: final/, the merged model, the card and pushes to the Hub."""
