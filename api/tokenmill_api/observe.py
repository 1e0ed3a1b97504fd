"""Metrics, traces and the status page of a front end."""

from fastapi import FastAPI

from tokenmill.settings import ApiSettings


def observe(app: FastAPI, settings: ApiSettings) -> None:
    """Called last, so that its middleware is outermost."""
