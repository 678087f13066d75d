"""The benchmark behind ``fusechain bench``.

``suites`` and ``peers`` say what is measured. On a GPU, ``runner`` hands the cases to ``worker`` processes, in which
``measure`` checks and times them; without one, ``offline`` checks and compiles them. Both fill a ``record.Report``,
which ``targets`` judges, ``tables`` prints and ``plots`` draws. ``models`` has the cases and runner for whole models.
"""
