"""What tests share: audio to order, toy models, a Label Studio's users, and ways to interrupt a command."""
