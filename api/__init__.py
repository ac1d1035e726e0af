"""The Flask app: the JSON API and the pages for operators."""
