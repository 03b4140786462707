"""The receipt store. docs/receipts.md describes what is on disk.

    receipt_log  the receipts of runs that have ended; slots holds those of unfinished runs
    writer       stores a run's receipt, with encoding; attachments stores its streams
    trace        stores and reads its system calls
    reader       finds receipts, with decoding and query; live measures and kills live runs
    expiry       deletes old records, when schedule says that a sweep is due
    folders      checks and lists the store's folders

Every run imports `writer` and `schedule`, so those must stay quick to import.
"""
