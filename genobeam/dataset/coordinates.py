from genobeam.records.batches import concatenate as concatenate
