"""Lets one thread at a time into the parts of TVM that are not safe for two."""

import threading

# TVM's Python code keeps the current block builder, and the tag of the op that it is lowering, in
# globals. A second thread would make a build fail, and so a fold or a fusion be missed.
BUILDING = threading.RLock()
