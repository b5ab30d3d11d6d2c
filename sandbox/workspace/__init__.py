"""The agent's side of the folders that commands share with the user: it starts and answers the brokers."""
