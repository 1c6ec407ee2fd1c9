from genobeam.pipeline.cli.main import run

run()
