"""The `find` task: box proposals from a whole scene, each refined and classified in a crop."""
