"""The receipt store. docs/receipts.md describes what is on disk.

`writer`, `attachments` and `schedule` serve a run, within the import budget. `reader`, `live` and
`expiry` serve the commands. Beneath both lie `journal` (ended runs) and `slots` (unfinished ones).
"""
