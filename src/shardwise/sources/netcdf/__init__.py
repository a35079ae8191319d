"""netCDF and HDF5 files, alone or joined along time."""
