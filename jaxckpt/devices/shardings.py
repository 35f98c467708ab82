from jaxckpt.devices.hardware import logical_spec as logical_spec
from jaxckpt.devices.hardware import shards_of as shards_of
