"""Reads what a fleet shows of itself."""

import json
import os
import shutil

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, port):
        url = f"http://127.0.0.1:{port}/metrics"
        self.text = httpx.get(url, trust_env=False, timeout=60).raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name, **labels):
        """Of the samples of `tokenmill_<name>` that have these labels. None if there is none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"tokenmill_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def values_of(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


def json_lines(process):
    """Fails on any whole line that is not JSON."""
    return [json.loads(line) for line in process.log.split("\n")[:-1]]


def find_program(name, package):
    """Its path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(name):
        return path
    reason = f"{name} is not on PATH: install Debian's {package} package"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
