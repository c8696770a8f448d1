"""Join a model of either kind to data of any kind."""

from pmle.data.binding import Binding
from pmle.data.checksums import Checksums
from pmle.data.dataset import as_dataset
from pmle.data.stream import on_disk
from pmle.errors import ModelError
from pmle.models.definition import Definition
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.stream.blocks import Blocks
from pmle.models.story.stream.source import bind_streamed


def bind(model: Definition, data: object, binding: Binding, hosts: Hosts) -> Problem:
    """The problem of fitting the model to these data, on these devices."""
    if not isinstance(model, StoryDefinition):
        if hosts.several or len(hosts.devices) > 1:
            raise ModelError(
                "a log_joint always gets the whole data, so it cannot be spread over devices: "
                "write the model as a story, or give one device"
            )
    elif hosts.several or on_disk(data):
        with hosts.together():
            blocks = Blocks(model, data, binding, hosts)
        if hosts.several or blocks.source is not None:
            return bind_streamed(blocks)
        data = blocks.whole
    table = as_dataset(data)
    return model.bind(table, binding).replace(hosts=hosts, checksums=Checksums(table))
