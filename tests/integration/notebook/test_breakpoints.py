"""Breakpoints in the notebook's own code."""


def test_a_cell_is_stepped_and_its_output_shows_where_the_user_stepped(kernel):
    cell = "def twice(x):\n    return 2 * x\nprint('before')\ny = twice(1)\nprint('y', y)\ndisplay('shown')"
    text = kernel.text(f"%%ranks --pause-on 5\n{cell}")
    assert "y = twice(1)" in text and "distdebug.current()" in text
    assert "return 2 * x" in kernel.text("job = distdebug.current()\njob.next(into=True)")
    assert "print('y', y)" in kernel.text("job.next()")
    assert kernel.text("job.next()").startswith("[0-2] y 2\n")
    assert kernel.text("job.resume()").startswith("ranks 0-2: 'shown'\nFinished.")


def test_a_line_of_a_notebook_function(kernel):
    number = kernel.text("def count():\n    for n in range(3):\n        n += 10\nlen(In) - 1")
    assert "n += 10" in kernel.text(f"job = distdebug.current()\njob.run(count, pause_on='In[{number}]:3')")
    assert kernel.text("job.resume(); job.eval('n')[0]") == "1"
    assert kernel.text("job.break_at(); job.resume().status") == "'ok'"
