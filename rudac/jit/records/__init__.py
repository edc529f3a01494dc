"""Records of traces, by which a new process finds a call's code in the disk cache without tracing it.

A trace is a function of the call and of what it reads from Python. A record lists those reads as look-ups of names,
none of which runs any code. Another process repeats them, and the digest of what they give is the key of the entry.
Plain Python that ran during the trace is not run again: the record has its bytecode, and all that it could reach.

| module | job |
|---|---|
| `store` | Finding and saving records. |
| `planning` | The reads that cover a trace's log, if any do. |
| `usage` | What a plain function's bytecode can reach. |
| `reads` | Making a read, and guarding it. |
| `digests`, `anatomy` | Digests of Python objects, which are equal between processes. |
| `library` | The functions and classes that are known by name, and which of them are pure. |
"""
