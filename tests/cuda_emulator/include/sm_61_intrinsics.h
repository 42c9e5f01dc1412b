// TVM includes this, and uses nothing from it here.
