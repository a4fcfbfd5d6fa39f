"""Reading, analyzing and rewriting jaxprs. Nothing here knows of ZeRO."""
