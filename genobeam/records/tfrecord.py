from genobeam.dataset.containers.tfrecord import read as read
