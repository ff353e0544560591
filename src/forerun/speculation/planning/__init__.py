"""How much to draft: acceptance estimates, the price of a row and the pace of costly drafters."""
