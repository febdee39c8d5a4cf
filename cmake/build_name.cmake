# Run as a script: writes OUTPUT, which defines the version with a hash of the code and data in SOURCES.
file(GLOB_RECURSE files ${SOURCES}/*.cpp ${SOURCES}/*.h ${SOURCES}/*.cu ${SOURCES}/*.cuh ${SOURCES}/*.json ${SOURCES}/*.toml)
foreach(file ${files})
    file(SHA256 ${file} hash)
    string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
string(SUBSTRING ${hash} 0 12 hash)
file(WRITE ${OUTPUT} "namespace inspan { extern const char* const build_name_text = \"${VERSION}+${hash}\"; }\n")
