# Copies other projects' shared libraries and licences into an installation. It runs at install time,
# when the libraries that the program loads are known. As a script, it installs one licence:
#
#   cmake -DCMAKE_INSTALL_PREFIX=FOLDER -DNAME=NAME -DPLACE=FILE -P cmake/bundle.cmake
cmake_policy(VERSION 3.25)

function(licence_files_in_folder folder result)
  file(GLOB entries RELATIVE ${folder} ${folder}/*)
  set(found "")
  foreach(entry IN LISTS entries)
    string(TOLOWER ${entry} lower)
    if(lower MATCHES "^(licen[cs]e|copying|notice|eula)")
      list(APPEND found ${folder}/${entry})
    endif()
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# conda leaves a package's licences in its package cache, and not in the environment.
function(licence_files_from_conda file result)
  cmake_path(GET file PARENT_PATH prefix)
  while(NOT IS_DIRECTORY ${prefix}/conda-meta AND NOT prefix STREQUAL "/")
    cmake_path(GET prefix PARENT_PATH prefix)
  endwhile()
  cmake_path(RELATIVE_PATH file BASE_DIRECTORY ${prefix})
  file(GLOB records ${prefix}/conda-meta/*.json)
  set(found "")
  foreach(record IN LISTS records)
    file(READ ${record} text)
    string(FIND "${text}" "\"${file}\"" position)
    if(position GREATER_EQUAL 0)
      string(JSON cached ERROR_VARIABLE ignored GET "${text}" link source)
      file(GLOB found ${cached}/info/licenses/*)
      break()
    endif()
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

function(licence_files_from_debian file result)
  # Where /lib is a link to /usr/lib, dpkg knows a file under only one of its two paths.
  string(REGEX REPLACE "^/usr/" "/" other_path ${file})
  execute_process(COMMAND dpkg-query --search ${file} ${other_path} OUTPUT_VARIABLE owners ERROR_QUIET)
  set(found "")
  if(owners MATCHES "(^|\n)([a-z0-9.+-]+)[:,]")
    file(GLOB found /usr/share/doc/${CMAKE_MATCH_2}/copyright)
  endif()
  if(found)
    # Debian's file only points to the text of a common licence, such as Apache's or the LGPL.
    file(READ ${found} text)
    string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" common "${text}")
    file(GLOB found ${found} ${common})
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# install_licence(NAME PLACE...) fills share/doc/optbench/third-party/NAME from the first place that
# leads to a licence. A place is a glob of folders that hold the licence, or of files that belong to
# the library's conda or Debian package.
function(install_licence name)
  set(destination ${CMAKE_INSTALL_PREFIX}/share/doc/optbench/third-party/${name})
  cmake_path(ABSOLUTE_PATH destination)
  set(found "")
  foreach(pattern IN LISTS ARGN)
    file(GLOB places ${pattern})
    foreach(place IN LISTS places)
      file(REAL_PATH ${place} place)
      if(NOT found AND IS_DIRECTORY ${place})
        licence_files_in_folder(${place} found)
      elseif(NOT found)
        licence_files_from_conda(${place} found)
        if(NOT found)
          licence_files_from_debian(${place} found)
        endif()
      endif()
    endforeach()
  endforeach()

  set(note $ENV{DESTDIR}${destination}/NOT-FOUND)
  file(REMOVE ${note})
  if(NOT found)
    string(CONCAT text "This installation holds code of ${name}, whose licence was not found on the system that "
           "built it. It works, but add the licence to share/doc/optbench/third-party/${name} before you "
           "give it to others.")
    message(WARNING "optbench: ${text}")
    # pip shows no warning of a build that succeeds.
    file(WRITE ${note} "${text}\n")
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES ${destination}/NOT-FOUND)
  endif()
  foreach(file IN LISTS found)
    file(REAL_PATH ${file} file)
    file(INSTALL ${file} DESTINATION ${destination} MESSAGE_NEVER)
  endforeach()
  return(PROPAGATE CMAKE_INSTALL_MANIFEST_FILES)
endfunction()

# Copies into lib/ each shared library that the program or optbench's library loads, with its licence.
function(install_needed_libraries program library)
  # The C and C++ runtimes must be the host's, to suit its MPI and its driver.
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
       PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|dl|m|pthread|rt|gcc_s|stdc\\+\\+|optbench_optim))\\.so")
  foreach(path IN LISTS needed)
    # One file under the name that is loaded: a wheel has no links, and would store each as a copy.
    cmake_path(GET path FILENAME loaded_name)
    file(REAL_PATH ${path} file)
    file(INSTALL DESTINATION ${CMAKE_INSTALL_PREFIX}/lib TYPE FILE RENAME ${loaded_name} FILES ${file})
    cmake_path(GET path STEM name)
    install_licence(${name} ${file})
  endforeach()
  return(PROPAGATE CMAKE_INSTALL_MANIFEST_FILES)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  install_licence(${NAME} ${PLACE})
endif()
