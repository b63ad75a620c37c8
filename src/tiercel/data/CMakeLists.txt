target_sources(tiercel PRIVATE
  batches.cpp
  data_size.cpp
  goldfish.cpp
  packed_part.cpp
  packing.cpp
  row_fill.cpp
  selection.cpp
  token_file.cpp
  token_file_writer.cpp
  truncation.cpp
)
