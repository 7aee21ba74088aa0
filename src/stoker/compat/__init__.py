"""The torch4keras ways into the Trainer."""
