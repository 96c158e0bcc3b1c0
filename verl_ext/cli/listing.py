import typer


def list_algorithms() -> None:
    """Show the algorithms and their settings."""
    from verl_ext.configs.catalog import choices, describe_algorithm

    typer.echo("\n\n".join(map(describe_algorithm, choices("algorithm"))))
