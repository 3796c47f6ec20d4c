"""Workers run models. They see token ids only."""
