from verl_ext.cli import app

app(prog_name="verl-ext")
