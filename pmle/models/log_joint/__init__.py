"""Models written as one function of the whole data set.

- `decorator` makes the model, and `definition` traces its function and joins it to data.
- `columns` hands the function its data, and notes what it reads.
- `program` is the traced function, and `rows` holds the data that it is given.
- `numeric` has the forms of all these for a function in NumPy, which is never traced.
"""
