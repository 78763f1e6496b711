"""Does a line's score find the alerts in a labelled log?"""
