"""Every model class of a library, built tiny and compared with its stock self."""
