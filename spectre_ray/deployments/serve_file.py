"""Reads a Serve config file, and checks the fleets in it before anything starts."""

import errno
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from spectre_ray.config import machine
from spectre_ray.config.footprint import Footprint, check_memory
from spectre_ray.config.gpus import gpus_needed
from spectre_ray.config.keys import read_keys, refuse_exposure, refuse_pasted_keys
from spectre_ray.config.keys_file import read_keys_file
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey_all
from spectre_ray.config.validation import ConfigError, did_you_mean, explain, unknown_key
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.deployments.claims import name_taken
from spectre_ray.deployments.layout import split
from spectre_ray.engine.listener import listen

_BUILDERS = ("spectre_ray:build_fleet", "spectre_ray.build_fleet")


@dataclass(frozen=True)
class ServeFile:
    schema: ServeDeploySchema
    fleets: dict[str, FleetConfig]  # by application name

    @classmethod
    def read(cls, path: Path, default_host: str = "0.0.0.0") -> "ServeFile":
        """`default_host` is the launcher's. Stock Serve's is every interface."""
        return cls.of(read_yaml(path), default_host)

    @classmethod
    def of(cls, document: object, default_host: str = "0.0.0.0") -> "ServeFile":
        if not isinstance(document, dict):
            raise ConfigError("the file must be a mapping with an `applications` list")
        _refuse_unknown_keys(document, ServeDeploySchema, "the file")
        if isinstance(http := document.get("http_options") or {}, dict):
            _refuse_unknown_keys(http, HTTPOptionsSchema, "http_options")
            document["http_options"] = {"host": default_host} | http
        if isinstance(applications := document.get("applications"), list):
            for index, application in enumerate(applications):
                _refuse_unknown_keys(application, ServeApplicationSchema, f"applications[{index}]")
        try:
            schema = ServeDeploySchema.model_validate(document)
        except ValidationError as error:
            raise ConfigError(explain(error, "the file")) from None

        ours = [app for app in schema.applications if app.import_path in _BUILDERS]
        fleets = {app.name: FleetConfig.parse(app.args) for app in ours}
        hosts = [name for name, fleet in fleets.items() if not fleet.join]
        if not hosts:
            raise ConfigError(f"no application is a fleet (import_path: {_BUILDERS[0]}, no join)")
        for fleet in fleets.values():
            if fleet.join and fleet.join not in hosts:
                raise ConfigError(f"join is {fleet.join!r}; use {' or '.join(map(repr, hosts))}")
            refuse_exposure(fleet, schema.http_options.host)
            refuse_pasted_keys(fleet)
        _refuse_shared_names(fleets)
        return cls(schema, fleets)

    def warnings(self) -> Iterator[str]:
        """What is allowed, and likely a mistake."""
        models = [model for fleet in self.fleets.values() for model in fleet.models]
        names = {model.name for model in models}
        for model in models:
            partners = {*(model.speculation.drafters or ()), *(model.drafting.targets or ())}
            for name in sorted(partners - names):
                if owner := next((each.name for each in models if name in each.names), None):
                    yield f"{model.name} names {name!r}, an alias or adapter; write {owner!r}"
                    continue
                hint = did_you_mean(name, names) or "is it in an application that joins later?"
                yield f"{model.name} names {name!r}, which is not in this file; {hint}"
        yield from self._key_warnings({name for model in models for name in model.names})
        for function in sorted({f for fleet in self.fleets.values() for f in fleet.own_policies}):
            package = function.partition(":")[0].partition(".")[0]
            if not (find_spec(package) or PathFinder.find_spec(package, ["."])):
                yield f"{function} needs {package!r}, which is not here; is it on Ray's head node?"

    def _key_warnings(self, names: set[str]) -> Iterator[str]:
        """A cluster's keys file may not be where its config is checked. A bad one is an error."""
        for path in filter(None, (fleet.keys_file for fleet in self.fleets.values())):
            if not os.access(path, os.R_OK):
                yield "keys_file cannot be read here to be checked; can each gateway read it?"
                continue
            for caller in dict.fromkeys(read_keys_file(path).values()):
                if unknown := sorted((caller.models or set()) - names):
                    hint = did_you_mean(unknown[0], names) or "does it join later?"
                    yield f"the key {caller.tenant.name} names a model not in this file; {hint}"

    def laid_out(self, gpus: int, surveyed: Mapping[str, list[Footprint]]) -> dict[str, Any]:
        """As a Serve config in which each of a fleet's own models has an application."""
        config, applications = self.schema.model_dump(mode="json", exclude_unset=True), []
        for schema, application in zip(
            self.schema.applications, config["applications"], strict=True
        ):
            application = {"name": schema.name} | application
            if (fleet := self.fleets.get(schema.name)) and not fleet.join:
                shares = {m.config.name: m.gpu_share for m in surveyed.get(schema.name, [])}
                applications += split(application, fleet, gpus, shares)
            else:
                applications.append(application)
        return config | {"applications": applications}

    def check_machine(self) -> dict[str, list[Footprint]]:
        """Checks the port, the keys, the models' sources, memory and GPUs. Returns the survey."""
        _check_port(self.schema.http_options)
        models, available, gpus = [], machine.available_memory_bytes(), machine.usable_gpus()
        for fleet in self.fleets.values():
            read_keys(fleet)
        for footprints in (surveyed := survey_all(self.fleets, gpus)).values():
            available -= check_memory(footprints, machine.total_memory_bytes(), available)
            models += footprints
        needed = gpus_needed([m.config for m in models], [m.gpu_share for m in models])
        if needed > gpus:
            build = "" if machine.torch_has_cuda() else ", since its torch is a CPU build"
            raise ConfigError(
                f"the models need {needed:g} GPU(s), and this machine offers {gpus}{build}; "
                "change their device, num_gpus, tensor_parallel or replicas"
            )
        return surveyed


def _refuse_shared_names(fleets: dict[str, FleetConfig]) -> None:
    holders: dict[tuple[str, str], str] = {}
    for application, fleet in sorted(fleets.items(), key=lambda each: bool(each[1].join)):
        for name in (name for model in fleet.models for name in model.names):
            holder = holders.setdefault((fleet.join or application, name), application)
            if holder != application:
                raise name_taken(name, application, holder)


def _check_port(http: HTTPOptionsSchema) -> None:
    try:
        listen(http.host, http.port).close()
    except (OSError, OverflowError) as error:
        is_taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = "the port is in use; stop what holds it, or choose another" if is_taken else error
        raise ConfigError(
            f"http_options: cannot listen on {http.host}:{http.port}: {cause}"
        ) from None


def _refuse_unknown_keys(section: Any, schema: Any, where: str) -> None:
    """Serve ignores them, which would turn a misspelling into a default."""
    if not isinstance(section, dict):
        return
    if fault := unknown_key(section, schema.model_fields, in_fleet=True):
        raise ConfigError(f"{where}: {fault}")
