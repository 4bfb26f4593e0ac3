"""Plans: their options, configs and saved files, plug-in methods, and where cuts fall."""
